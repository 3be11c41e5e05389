"""One-line descriptions of the built-in policies, for readers of the terminal output and the report."""

from gradcast.plugins import split_lag_suffix

_DESCRIPTIONS = {  # {b} is the number of periods in the policy's name
    "boosted": "lookahead, plus gradient-boosted trees that correct its errors",
    "lookahead": "incremental updates, plus a forecast of the next period's shift",
    "iu": "incremental update: trains the latest model on each new period",
    "bu": "batch update: trains on the last {b} periods, weighted equally",
    "fgd": "future gradient descent: a network weights the last {b} periods",
    "fgd-linear": "future gradient descent: learned weights on the last {b} periods",
    "spmf": "trains on each new period and on a sample of older rows",
    "asmg": "a recurrent network combines the last {b} models",
    "decay": "trains on the last {b} periods, with weights that halve by age",
    "fixed": "trains on past periods with the weights of --lag-weights",
    "constant": "control: predicts the label rate so far for every row",
    "frozen": "control: never retrained after warm-up",
    "ideal": "control: trains on the period that it is scored on",
}


def describe_policy(name: str, docstring: str | None) -> str:
    """Return the description of a built-in policy, or else the first line of its class's `docstring`."""
    stem, lag_arguments = split_lag_suffix(name)
    if stem in _DESCRIPTIONS:
        return _DESCRIPTIONS[stem].format(b=next(iter(lag_arguments), None))
    return (docstring or "").strip().partition("\n")[0].removesuffix(".") or "a custom policy"
