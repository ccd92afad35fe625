"""A right answer may rely on what is evidently true of the data, or on what its prompt says."""

import pytest

CLUB = """
CREATE TABLE tier (id INTEGER PRIMARY KEY, label TEXT);
INSERT INTO tier VALUES (1, 'Bronze'), (2, 'Silver'), (3, 'Gold'), (4, 'Platinum');
CREATE TABLE member (id INTEGER PRIMARY KEY, forename TEXT, surname TEXT, joined TEXT,
    tier_id INT REFERENCES tier, visits INT, weight INT);
CREATE TABLE visit (id INTEGER PRIMARY KEY, member_id INT REFERENCES member, day TEXT, year INT,
    hours INT, rate REAL, cost REAL, low INT, high INT, score INT, remark TEXT, place INT);
CREATE TABLE friend (one INT REFERENCES member, other INT REFERENCES member);
WITH RECURSIVE c(x) AS (SELECT 1 UNION ALL SELECT x + 1 FROM c LIMIT 36)
INSERT INTO member SELECT x, 'Fore' || char(97 + x % 6), 'Sur' || char(97 + (x - 1) / 6),
    date('2015-01-01', (x * 37 % 900) || ' days'), 1 + x * x % 7 % 4, 0,
    iif(x = 14, NULL, 50 + x % 11) FROM c;
WITH RECURSIVE c(x) AS (SELECT 1 UNION ALL SELECT x + 1 FROM c LIMIT 150)
INSERT INTO visit SELECT x, 1 + x * x % 31, date('2018-01-01', (x * 53 % 1500) || ' days'), 0,
    1 + x % 4, 2.5 * (1 + x % 7), 0, x * 7 % 60, x * 7 % 60 + x % 5,
    iif(x % 5, x % 9, NULL), iif(x % 5, 'remark ' || x, NULL), 1 + x % 6 FROM c;
UPDATE visit SET year = substr(day, 1, 4), cost = hours * rate;
UPDATE member SET visits = (SELECT count(*) FROM visit WHERE member_id = member.id);
INSERT INTO friend SELECT id, 1 + id * 5 % 17 FROM member WHERE id > 18;
INSERT INTO friend SELECT other, one FROM friend;
"""
VISITS = "FROM visit v JOIN member m ON m.id = v.member_id"
GOLD_TIER = "SELECT count(*) FROM member m JOIN tier t ON t.id = tier_id WHERE label = 'Gold'"
NAMED = "forename = 'Forec' AND surname = 'Sura'"

EQUALS = {
    "a key of two columns": (
        f"SELECT sum(hours) {VISITS} WHERE {NAMED}",
        f"SELECT sum(hours) FROM visit WHERE member_id = (SELECT id FROM member WHERE {NAMED})",
    ),
    "a year and its date": (
        "SELECT id FROM visit WHERE year = 2019",
        "SELECT id FROM visit WHERE day LIKE '2019%'",
    ),
    "a total and its factors": (
        "SELECT id FROM visit WHERE cost > 30",
        "SELECT id FROM visit WHERE hours * rate > 30",
    ),
    "NULLs that go together": (
        "SELECT id FROM visit WHERE score IS NULL",
        "SELECT id FROM visit WHERE remark IS NULL",
    ),
    "one value never above another": (
        "SELECT id, high - low FROM visit",
        "SELECT id, abs(low - high) FROM visit",
    ),
    "a range": (
        "SELECT id FROM visit WHERE place <> 1",
        "SELECT id FROM visit WHERE place > 1",
    ),
    "a stored count": (
        "SELECT id, visits FROM member WHERE tier_id = 2",
        "SELECT id, (SELECT count(*) FROM visit WHERE member_id = m.id) FROM member m"
        " WHERE tier_id = 2",
    ),
    "pairs that go both ways": (
        "SELECT other FROM friend WHERE one = 20",
        "SELECT one FROM friend WHERE other = 20",
    ),
    "a tie under a window": (
        "SELECT member_id, id FROM (SELECT *, row_number() OVER"
        " (PARTITION BY member_id ORDER BY hours DESC) AS n FROM visit) WHERE n = 1",
        "SELECT member_id, max(id) FROM visit v WHERE hours ="
        " (SELECT max(hours) FROM visit WHERE member_id = v.member_id) GROUP BY 1",
    ),
    "the order inside group_concat": (
        "SELECT surname, group_concat(forename, '; ') FROM member GROUP BY 1",
        "SELECT surname, group_concat(forename, '; ' ORDER BY id DESC) FROM member GROUP BY 1",
    ),
    "the same, through a star": (
        "SELECT * FROM (SELECT surname, group_concat(id) AS ids FROM member GROUP BY 1)",
        "SELECT surname, group_concat(id ORDER BY id DESC) FROM member GROUP BY 1",
    ),
    "unique names under a subquery": (
        "SELECT label, count(*) FROM (SELECT label FROM member JOIN tier t ON t.id = tier_id)"
        " GROUP BY label",
        "SELECT label, count(*) FROM member JOIN tier t ON t.id = tier_id GROUP BY t.id",
    ),
    "no NULL that the gold did not expect": (
        "SELECT 1.0 * sum(weight) / count(*) FROM member WHERE surname = 'Sura'",
        "SELECT avg(weight) FROM member WHERE surname = 'Sura'",
    ),
    "a float's last digits in text": (
        "SELECT (100.0 * sum(hours) / 7) || '%' FROM visit",
        "SELECT (sum(hours) / 7.0 * 100) || '%' FROM visit",
    ),
}


@pytest.mark.parametrize("fact", EQUALS)
def test_an_answer_may_rely_on(grader, fact):
    gold, answer = EQUALS[fact]
    grade = grader(gold, CLUB)
    assert grade(answer).reward == 1.0
    assert not grade(f"SELECT * FROM ({gold}) WHERE (SELECT count(*) FROM visit) = 150").correct


def test_an_id_may_stand_for_a_name_only_if_the_prompt_gives_it(grader):
    by_id = "SELECT count(*) FROM member WHERE tier_id = 3"
    told = grader(GOLD_TIER, CLUB, task={"evidence": "gold refers to tier_id = 3"})
    assert told(by_id).correct
    assert grader(by_id, CLUB)(GOLD_TIER).correct
    assert grader(GOLD_TIER, CLUB)(by_id).miss == "hidden_data"


def test_a_list_that_the_gold_sorts_must_be_in_its_order(grader):
    grade = grader("SELECT group_concat(label ORDER BY label) FROM tier", CLUB)
    assert not grade("SELECT group_concat(label ORDER BY label DESC) FROM tier").correct


def test_a_code_in_capitals_stays_with_its_name(grader):
    script = CLUB + "ALTER TABLE tier ADD code; UPDATE tier SET code = upper(substr(label, 1, 3))"
    assert grader(GOLD_TIER, script)(GOLD_TIER.replace("label = 'Gold'", "code = 'GOL'")).correct


def test_a_full_text_table_can_be_searched_in_the_variants(grader):
    script = """CREATE VIRTUAL TABLE note USING fts5(kind);
        INSERT INTO note VALUES ('red'), ('blue'), ('red'), ('green')"""
    grade = grader("SELECT count(*) FROM note WHERE kind = 'red'", script)
    assert grade("SELECT count(*) FROM note WHERE note MATCH 'red'").correct
    assert not grade("SELECT 2").correct
