"""Look-ahead: forecast the update that the next period will require, and serve it in advance as an offset.

The trunk is the model that IU trains. The offset is added to its logit only when serving. Start with `policy`.
"""
