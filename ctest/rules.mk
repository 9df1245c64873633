.PHONY: test-valgrind

VALGRIND := valgrind --quiet --error-exitcode=1 --trace-children=yes --fair-sched=yes \
	--trace-children-skip=*/python*,*/sh,*/failing-cases --smc-check=all \
	--leak-check=full --show-leak-kinds=definite --errors-for-leak-kinds=definite \
	--suppressions=$(CURDIR)/ctest/valgrind.supp

# The first two start dozens of processes each. A forked child "loses" what other threads held.
NOT_UNDER_VALGRIND := -x load. -x faults.every_driver_call -x life.forking

test-valgrind: build
	LD_LIBRARY_PATH=$(abspath $(BUILD))/sim:$(abspath $(BUILD)) $(BUILD)/ctest/run-suite \
		-j $$(nproc) --wrapper '$(VALGRIND)' $(NOT_UNDER_VALGRIND) $(CASES)
