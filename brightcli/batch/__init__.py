"""Batches: item discovery, planning, execution and transactional outputs."""
