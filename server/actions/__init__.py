"""The agent's actions: their table, and how one is read from a reply or written as one.

Patterns here write `(?>(?:...)*)` where a group can fail midway. Before Python 3.11.5, the shorter
`(?:...)*+` then goes on from the wrong place.
"""
