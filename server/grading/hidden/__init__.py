"""Small hidden databases on which a lucky query and the gold part ways.

What must stay true comes from the real data (`facts`, `mining`, `keys`) and from the task's words
(`wording`). What must be tested comes from the gold (`clues`, `mutants`). A `plan` weighs the two.
Random `rows` make drafts, `edits` aim them at mutants, and `mending` keeps them to the plan.
`choose` runs the search on a `bench`, and keeps the best few.
"""
