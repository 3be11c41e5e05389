"""Rewrites formatted numbers as plain ones: $1,234.50, 1.234,5 € and 1.2345e3 become 1234.5, and 5% becomes 0.05."""

import polars as pl

GROUP_SPACES = " '\u2019\u00a0\u202f"  # thousands separators under either decimal mark
PATTERN_BY_MARK = {
    mark: rf"^\s*[-+]?([1-9]\d{{0,2}}([{thousands}{GROUP_SPACES}]\d{{3}})+|\d+)([{decimal}]\d+)?([eE][-+]?\d+)?\s*$"
    for mark, decimal, thousands in (("point", ".", ","), ("comma", ",", "."))
}
_OTHER_POINT_PATTERN = r"^([1-9]\d?(,\d\d)+,\d{3}(\.\d+)?|\.\d+)$"  # Indian grouping, or no leading zero
_CURRENCY_CODES = (
    "USD|EUR|GBP|JPY|CNY|CHF|CAD|AUD|NZD|HKD|SGD|INR|KRW|BRL|MXN|RUB|TRY|ZAR|SEK|NOK|DKK|PLN|CZK|HUF|IDR|THB|AED"
)
_CURRENCY = rf"[A-Z]{{0,2}}\p{{Sc}}|{_CURRENCY_CODES}|kr\.?|zł|Kč|Rs\.?|元|円"
UNIT_PATTERN = f"{_CURRENCY}|%"
_SIGN = "[-+\u2212]"
_FORMATTED_PATTERN = (
    rf"^\s*(?<sign>{_SIGN}|\()?(?<prefix>{_CURRENCY})?\s*(?<inner_sign>{_SIGN}|\()?"
    rf"(?<digits>[0-9.,{GROUP_SPACES}]*[0-9])\s*(?<suffix>{UNIT_PATTERN})?(?<close>\))?\s*$"
)
_EXPONENT_PATTERN = r"^\s*[-+]?(\d+\.\d*[eE][-+]?|\d[eE][-+])\d{1,3}\s*$"  # not 12e45678, which is hexadecimal


def format_floats(numbers: pl.Series) -> pl.Series:
    """Return the text that has the same token as each float."""
    integers = numbers.cast(pl.Int64, strict=False)
    is_integer = (integers.cast(pl.Float64) == numbers).fill_null(False)
    return integers.cast(pl.String).zip_with(is_integer, numbers.cast(pl.String))


def convert_exponents(cells: pl.Series) -> pl.Series:
    """Return each number in scientific notation as a float column would hold it, and null for other cells."""
    numbers = cells.str.strip_chars().cast(pl.Float64, strict=False)
    return format_floats(numbers).set(~cells.str.contains(_EXPONENT_PATTERN), None)


def remove_separators(digits: pl.Expr, mark: str) -> pl.Expr:
    """Remove the thousands separators, and write the decimal mark as a point."""
    return digits.str.replace_all(f"[{',' if mark == 'point' else '.'}{GROUP_SPACES}]", "").str.replace(",", ".")


def convert_formatted_numbers(cells: pl.Series, mark: str | None, is_numeric_column: bool) -> pl.Series:
    """Return each formatted number as plain text, and null for other cells.

    Args:
        mark: The column's decimal mark, "point" or "comma", which decides cells such as 1,234. "none" if its commas
            are not part of numbers, and None if that is unknown.
        is_numeric_column: Whether a bare 12,5 is a number even without a `mark`. Otherwise it may be two ids.
    """
    digits, suffix = pl.col("digits"), pl.col("suffix").fill_null("")
    sign = pl.concat_str("sign", "inner_sign", ignore_nulls=True)
    fits_point, fits_comma = (digits.str.contains(PATTERN_BY_MARK[key]) for key in ("point", "comma"))
    has_mark = mark in PATTERN_BY_MARK
    # A trailing € follows a decimal comma, and a percentage is rarely in the thousands.
    prefers_comma = pl.lit(mark == "comma") if has_mark else (suffix == "€") | (suffix == "%")
    prefers_comma &= (suffix != "%") | digits.str.contains(",", literal=True)
    plain = (
        pl.when(fits_comma & (prefers_comma | ~fits_point))
        .then(remove_separators(digits, "comma"))
        .when(fits_point | digits.str.contains(_OTHER_POINT_PATTERN))
        .then(remove_separators(digits, "point"))
    )
    has_affix = pl.col("prefix").is_not_null() | (suffix != "") | sign.is_in(["(", "\u2212"])
    has_both_marks = digits.str.contains(r",.*\.|\..*,") & (mark != "none")
    is_number = (has_affix | has_both_marks | has_mark | is_numeric_column) & (sign.str.len_chars() <= 1)
    is_number &= (sign == "(") == pl.col("close").is_not_null()
    minus = pl.when(sign.is_in(["", "+"])).then(pl.lit("")).otherwise(pl.lit("-"))
    exponent = pl.when(suffix == "%").then(pl.lit("e-2")).otherwise(pl.lit(""))
    parts = cells.str.extract_groups(_FORMATTED_PATTERN).struct.unnest()
    text = parts.select(pl.when(is_number).then(minus + plain + exponent)).to_series()
    is_integer = text.str.contains(r"^-?\d+$").fill_null(False)  # a float would round a long one
    return text.zip_with(is_integer, format_floats(text.cast(pl.Float64, strict=False)))
