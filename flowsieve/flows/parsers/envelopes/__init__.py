"""What log shippers and syslog put around a record. `JsonLinesParser` applies these steps to every block.

1. `framing` gives each record of an array, or of octet-counted syslog, a line.
2. `record_keys` finds, once per JSON shape, the keys that are the record's, or the string that holds the record.
3. `payloads` copies such strings, and the text after `syslog` headers, to a new block, which is parsed in turn.
4. `rows` reads the payloads that are delimited text rather than JSON.
"""
