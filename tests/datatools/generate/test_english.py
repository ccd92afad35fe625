import pytest

from sql_env.datatools.generate.entities import Noun, column_noun, table_noun


@pytest.mark.parametrize(
    ("name", "one", "many"),
    [
        ("orders", "order", "orders"),
        ("People", "person", "people"),
        ("Addresses", "address", "addresses"),
        ("stadium", "stadium", "stadiums"),
        ("campuses", "campus", "campuses"),
        ("CONTESTANTS", "contestant", "contestants"),
        ("OrderLines", "order line", "order lines"),
        ("TV_Channel", "TV channel", "TV channels"),
        ("Ref_Template_Types", "template type", "template types"),
        ("singer_in_concert", "singer_in_concert record", "singer_in_concert records"),
        ("cars_data", "cars_data record", "cars_data records"),
        ("Has_Pet", "Has_Pet record", "Has_Pet records"),
        ("客户", "客户 record", "客户 records"),
        ("$$", "$$ record", "$$ records"),
    ],
)
def test_a_row_is_named_after_its_table(name, one, many):
    assert table_noun(name) == Noun(one, many)


@pytest.mark.parametrize(
    ("name", "one", "many"),
    [
        ("pet_age", "age", "ages"),
        ("status", "status", "statuses"),
        ("stock", "stock", "stock values"),
        ("LName", "last name", "last names"),
        ("date_of_birth", "date of birth", "dates of birth"),
        ("Year_awarded", "year awarded", "years awarded"),
        ("Num_of_Ticket", "number of tickets", "numbers of tickets"),
        ("MPG", "MPG", "MPG values"),
        ("Weight (kg)", "weight (kg)", "weights (kg)"),
        ("Is_male", "Is_male value", "Is_male values"),
        ("Directed_by", "Directed_by value", "Directed_by values"),
        ("killed", "killed value", "killed values"),
    ],
)
def test_a_column_is_named_in_words_unless_they_make_no_noun(name, one, many):
    assert column_noun(name, Noun("pet", "pets")) == Noun(one, many)


def test_the_verb_agrees_with_a_plural_name():
    songs = Noun("song", "songs")
    assert [column_noun(name, songs).be for name in ("sales", "status")] == ["are", "is"]
