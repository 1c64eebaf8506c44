"""All that a method is written with: Processor, Call, the edits, Evaluation and the report."""
