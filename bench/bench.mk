.PHONY: bench bench-faults bench-limits

# An installed package comes with bytecode. Without it, every start would compile the sources.
bench: $(DEV)
	$(BIN)/python -m compileall -q gateway supervisor
	$(BIN)/python -m bench.compare $(ARGS)

bench-faults: $(DEV)
	$(BIN)/python -m bench.faults $(ARGS)

bench-limits: $(DEV)
	$(BIN)/python -m bench.limits $(ARGS)
