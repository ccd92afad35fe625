"""Routes: sessions, HTTP episodes, discovery, MCP and the web page."""
