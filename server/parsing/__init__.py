"""How the text of a reply is read. `sql_env.server.actions` is the way in."""
