# The model checks, and the longer runs of the models and of the fuzz tests in tests/fuzz.

CHECKS += test-models
PREEMPTIONS ?= 4
FUZZ_CASES ?= 100000
FUZZ_SEED ?= 1

# A folder of its own, since the flag would make cargo rebuild everything in the usual one.
WITH_LOOM := RUSTFLAGS='--cfg loom' CARGO_TARGET_DIR=$(CARGO_TARGET_DIR)/loom

.PHONY: test-models test-models-long test-fuzz-long

test-models:
	$(WITH_LOOM) cargo clippy --quiet --locked --lib --profile test -- --deny warnings
	$(WITH_LOOM) cargo test --quiet --locked --lib ::model::

test-models-long:
	LOOM_MAX_PREEMPTIONS=$(PREEMPTIONS) $(WITH_LOOM) cargo test --locked --lib ::model::

test-fuzz-long: sim
	PROPTEST_CASES=$(FUZZ_CASES) PROPTEST_RNG_SEED=$(FUZZ_SEED) GPUMEM_SIM_DIR=$(abspath $(BUILD))/sim \
		cargo test --locked --test fuzz
