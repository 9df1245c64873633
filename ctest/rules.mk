.PHONY: test-valgrind

VALGRIND := valgrind --quiet --error-exitcode=1 --trace-children=yes --fair-sched=yes \
	--trace-children-skip=*/python*,*/sh,*/failing-cases --smc-check=all \
	--leak-check=full --show-leak-kinds=definite --errors-for-leak-kinds=definite

test-valgrind: build
	LD_LIBRARY_PATH=$(abspath $(BUILD))/sim:$(abspath $(BUILD)) \
		$(BUILD)/ctest/run-suite -j $$(nproc) --wrapper '$(VALGRIND)' $(CASES)
