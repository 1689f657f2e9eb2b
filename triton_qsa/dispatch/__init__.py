"""Which backend serves a call and why, from the tuning tables and the journal. Nothing here tunes."""
