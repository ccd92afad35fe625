"""How the heuristic policy turns a question and a schema into SQL, by rules of English."""
