"""What both products share: the training loop, commands, files, tables and the report page."""
