from typer.testing import CliRunner

from sql_env.cli.main import app


def test_import_applies_its_options_and_shows_what_it_wrote(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "shops.csv").write_text("id\tversion\n1\t1.10\n")
    (tmp_path / "sales.csv").write_text("shop_id\tday\tsum\n1\t1.2.2024\t1,234\n1\t\t\n")
    options = "--delimiter tab --decimal , --date-format %d.%m.%Y --text version"
    result = CliRunner().invoke(app, f"data import shops.csv sales.csv --out a.sqlite {options}")
    assert result.stdout.splitlines() == [
        "shops: 1 row",
        "  id INTEGER, primary key",
        "  version TEXT",
        "sales: 2 rows",
        "  shop_id INTEGER, references shops",
        "  day DATE",
        "  sum REAL",
        "Wrote a.sqlite",
    ]
