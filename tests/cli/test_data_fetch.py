import json
import zipfile

from typer.testing import CliRunner

from sql_env.cli.main import app
from sql_env.data import BUILT_IN


def test_fetch_gives_credit_and_then_spider_is_listed(tmp_path):
    tasks = json.dumps([{"db_id": "shop", "question": "Q?", "query": "SELECT 1"}])
    with zipfile.ZipFile(tmp_path / "spider.zip", "w") as archive:
        archive.writestr("spider/dev.json", tasks)
        archive.writestr("spider/train_spider.json", tasks)
        archive.writestr("spider/database/shop/shop.sqlite", BUILT_IN["ecommerce"]())
    runner = CliRunner(env={"SQL_ENV_CACHE": str(tmp_path / "cache")})
    fetch = ["data", "fetch", "spider", "--from", str(tmp_path / "spider.zip")]

    output = runner.invoke(app, fetch).stdout
    assert "CC BY-SA 4.0" in output and "Yu et al." in output and "is now in" in output
    assert "is already in" in runner.invoke(app, fetch).stdout
    listing = runner.invoke(app, ["data", "list"]).stdout
    assert "spider-dev" in listing and "data fetch" not in listing
