"""`wgtorch serve PROGRAM`: a generator or an embedder behind OpenAI's HTTP API."""
