import pytest

from sql_env.server.tasks.descriptions import read_descriptions

TEXT = (
    "original_column_name,column_name,column_description,data_format,value_description\r\n"
    'Amt ,amount,price in a café,real,"0: free\r\n1: paid",,\r\n'
    "first_name,first name,First Name,text,\r\n"
    ",,,,\r\n"
    "CDS,,the school's code\r\n"
)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "cp1252", "utf-16"])
@pytest.mark.parametrize("delimiter", ",;")
def test_each_column_gets_one_line_that_repeats_nothing(tmp_path, encoding, delimiter):
    (tmp_path / "Order Lines.csv").write_bytes(TEXT.replace(",", delimiter).encode(encoding))
    assert read_descriptions(tmp_path) == {
        ("order lines", "amt"): "amount; price in a café; 0: free 1: paid",
        ("order lines", "cds"): "the school's code",
    }


def test_one_unreadable_file_costs_only_its_own_descriptions(tmp_path, caplog):
    (tmp_path / "a.csv").write_text("something,else\n")
    (tmp_path / "b.csv").write_bytes(TEXT.encode())
    assert {table for table, _ in read_descriptions(tmp_path)} == {"b"}
    assert "a.csv" in caplog.text
