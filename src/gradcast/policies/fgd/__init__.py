"""Future Gradient Descent (Ye et al., UAI 2022): a window policy whose lag weights come from a learned generator.

`base` has the loop, `gradient_matching` the generator's loss, and `neural` and `linear` the two policies.
"""
