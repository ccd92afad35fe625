"""Small hidden databases on which a lucky query and the gold part ways.

profile (the real data) + clues (the gold) -> plan -> rows -> workshop -> choose (by mutants)
"""
