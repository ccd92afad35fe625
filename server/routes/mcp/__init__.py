"""The actions as Model Context Protocol tools."""
