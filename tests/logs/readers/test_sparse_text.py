"""Vowpal Wabbit's feature syntax, and fields that a file omits."""

import pytest

from gradcast.config import Settings
from gradcast.logs import read_rows
from tests.logs.log_fixtures import write_text

VW_LINES = [
    "1 |e :0.5 :0.25 a :2 :0 :3",
    "1 |e:2 :1 :4 |f :1 |e :8",
    "1 | :1 :2 |g country:US country:DE city=Paris :word :0.5",
    "1 |g country:US a:-1e-1 url:http://a.b/c",
    "1 'tag|g country:DE word",
    "1 |e 0:0.5 4:2 a |f",
]


def test_features_match_vowpal_wabbit(tmp_path):
    """Both must have the same values in each row, and agree on which features are the same one."""
    vowpalwabbit = pytest.importorskip("vowpalwabbit")
    workspace = vowpalwabbit.Workspace("--quiet --noconstant")
    ((_, features),) = read_rows(write_text(tmp_path / "a.vw", "\n".join(VW_LINES) + "\n"), Settings(label="label"))
    pairs = set()
    for line, row in zip(VW_LINES, features.iter_rows(named=True), strict=True):
        actual = [((name, item["id"]), item["value"]) for name in row for item in row[name] or () if item["value"]]
        namespaces = [section.split(" ")[0].split(":")[0] or "features" for section in line.split("|")[1:]]
        actual.sort(key=lambda feature: namespaces.index(feature[0][0]))
        expected = list(workspace.parse(line).iter_features())
        assert [value for _, value in actual] == pytest.approx([value for _, value in expected])
        pairs |= {(name, index % 2**18) for (name, _), (index, _) in zip(actual, expected, strict=True)}
    assert len(pairs) == len({name for name, _ in pairs}) == len({index for _, index in pairs})


@pytest.mark.parametrize(
    ("name", "line", "fields"), [("a.vw", "|Item i1", {"item", "promo"}), ("a.ffm", "0:1:1", {"field_0", "field_1"})]
)
def test_absent_field_is_an_empty_column(name, line, fields, tmp_path):
    path = write_text(tmp_path / name, line)
    ((_, features),) = read_rows(path, Settings(label="label"), fields)
    assert [features[field].null_count() for field in sorted(fields)] == [0, 1]
    ((_, features),) = read_rows(path, Settings(label="label"), {"other"})
    assert features.columns == []
