import polars as pl
from hypothesis import given
from hypothesis import strategies as st

from flowsieve.common import factorize_column


@given(st.lists(st.none() | st.text(max_size=20), max_size=30), st.sampled_from([1, 1000]), st.integers(0, 2000))
def test_factorize_column_round_trips_with_unique_values(values, repeat_count, address_count):
    values = values * repeat_count + [f"10.0.0.{number}" for number in range(address_count)]
    codes, unique_values = factorize_column(pl.Series(values, dtype=pl.String))
    assert [unique_values[code] for code in codes] == values
    assert unique_values == list(dict.fromkeys(values))
