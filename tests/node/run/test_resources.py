import pytest

from rollswarm.node.run.resources import ResourceEstimate, ResourceLimits, parse_amount

SMALL = ResourceEstimate(model=270_000_000, tokenizer=2_000_000)


@pytest.mark.parametrize(
    ("text", "size"), [("8GB", 8 * 10**9), ("1.5 GiB", 3 << 29), ("20Mbit/s", 2_500_000), ("2mb", 2 * 10**6)]
)
def test_an_amount_is_read_in_bytes(text, size):
    assert parse_amount(text) == size


@pytest.mark.parametrize("text", ["8", "0GB", "-1GB", "GB", "1.2.3GB", "8 parsecs", "9" * 400 + "GB"])
def test_anything_else_is_refused_with_an_example(text):
    with pytest.raises(ValueError, match="as in 8GB"):
        parse_amount(text)


def test_a_shortfall_names_the_limit_that_is_in_the_way(tmp_path):
    assert not SMALL.disk_shortfall(ResourceLimits(), tmp_path / "new", 1)
    assert "--max-disk allows" in SMALL.disk_shortfall(ResourceLimits(disk=SMALL.model), tmp_path, 0)
    assert "free" in SMALL.disk_shortfall(ResourceLimits(), tmp_path, 1 << 60)
