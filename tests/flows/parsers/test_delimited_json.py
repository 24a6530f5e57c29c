"""The compiled conversion of delimited rows to JSON gives what decoding each column gives."""

from hypothesis import given
from hypothesis import strategies as st

from flowsieve.flows.mapping import RawRecordBatch, load_formats
from flowsieve.flows.parsers import Fingerprints
from flowsieve.flows.parsers.delimited import DelimitedParser

CELLS = st.one_of(
    st.text("0019.-+eE", max_size=6),
    st.text("a1 \t\x01\x7f\\/é\u2028", max_size=40),
    st.text("a1 ,\n", max_size=5).map('"{}"'.format),
    st.sampled_from(['a"b', '"a""b"', "null", "1e100", "12345678901234567890.5"]),
)


@given(st.lists(st.tuples(CELLS, CELLS, CELLS), min_size=1, max_size=8), st.sets(st.sampled_from("abc")))
def test_serialized_rows_equal_those_of_decoded_columns(rows, excluded_columns):
    parser = DelimitedParser(load_formats(None), Fingerprints())
    list(parser.parse_block(b"a,b,c\n1,2,3\n4,5,6\n"))
    text = "".join(",".join(row) + "\n" for row in [("7", "8", "9"), *rows]).encode()
    ((raw_batch,),) = (chunk.raw_batches for chunk in parser.parse_block(text, has_more=False))
    expected = RawRecordBatch.serialize_records(raw_batch, excluded_columns)
    assert raw_batch.serialize_records(excluded_columns).to_list() == expected.to_list()


def test_excess_empty_cells_do_not_overwrite_the_cells_of_other_rows():
    parser = DelimitedParser(load_formats(None), Fingerprints())
    list(parser.parse_block(b"a,b\n1,2\n3,4\n"))
    (chunk,) = parser.parse_block(b"5,6" + b"," * 1000 + b"\n7,8" + b"," * 1000 + b"\n")
    assert chunk.raw_batches[0].serialize_records(()).to_list() == ['{"a":5,"b":6}', '{"a":7,"b":8}']
