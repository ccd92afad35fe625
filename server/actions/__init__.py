"""The agent's actions: reading one from a reply, and performing it.

Patterns here write `(?>(?:...)*)` where a group can fail midway. Before Python 3.11.5, the shorter
`(?:...)*+` then goes on from the wrong place.
"""
