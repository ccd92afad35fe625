"""Hidden variants: small databases on which a lucky query and the gold give different results.

They are made by mutation testing. A mutant is the gold with one change, a draft is a candidate
variant, and a draft exposes a mutant if the mutant gives another result on it than the gold.

1. Constraints say what must stay true. `facts` measures the real data, `relations` learns rules
   between its columns, and `constraints` adds keys and links, and picks those that a task keeps.
2. Goals say what must be tested. In `goals`, each SQL construct yields its mutants and the rows
   that it `needs`. `names` resolves its columns, and `boundaries` finds values around a constant.
3. Rows are drawn at random in `rows`, aimed at a mutant in `edits`, and repaired in `draft`.
4. `ambiguity` rejects a draft on which another right query could differ from the gold.
5. `search` tries a list of strategies, and keeps the few drafts that expose the most mutants.
   `bench` loads each draft and runs the queries.

Those variants know only the gold. For an answer that is right on the real database,
`counterexample` searches again with both in view. `terms` and `dispute` say where the two differ,
`frames` joins tables to their parents, and `plausibility` compares hidden rows with real ones.

`writes` turns a write into queries for the same stages. `cells` does arithmetic on single values.
"""
