"""Between text and tokens: templates, detokenising, stop strings and reasoning."""
