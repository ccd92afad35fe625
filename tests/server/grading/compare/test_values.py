from collections import Counter
from random import Random

from sql_env.server.grading.compare.values import Canon, bag_of

KINDS = [
    [0, 1, 7, -3, 10**15],
    ["Ann", "bo", "é", ":", "b,a", "a,b", "pi is 3.14159265358979312"],
    ["1", "-3", "07", "2.5", "", " 1"],
    [1.0, 2.5, 7.000000000001, 1e15 + 0.5, None, b"1"],
]


def test_a_column_has_the_form_of_its_cells_taken_one_by_one():
    random = Random(0)

    def column():
        pool = [cell for kind in random.sample(KINDS, random.choice([1, 1, 2])) for cell in kind]
        return random.choices(pool, k=3)

    for _ in range(2000):
        canon = Canon([(cell,) for cell in column()], random.choice([(), ((0, ","),)]))
        cells = column()
        assert canon.columns([(cell,) for cell in cells]) == [tuple(map(canon.cell, cells))]
        assert bag_of(cells) == Counter(cells)
