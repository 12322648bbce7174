"""The version of all messages. Nodes and ranks that have another are turned away with a notice."""

PROTOCOL_VERSION = 4
