.PHONY: test-valgrind test-asan

VALGRIND := valgrind --quiet --error-exitcode=1 --trace-children=yes --fair-sched=yes --vgdb=no \
	--trace-children-skip=*/python*,*/sh,*/failing-cases --smc-check=all \
	--leak-check=full --show-leak-kinds=definite --errors-for-leak-kinds=definite \
	--suppressions=$(CURDIR)/ctest/valgrind.supp

# These start dozens of processes each.
NOT_UNDER_VALGRIND := -x load. -x faults.every_driver_call
# A forked child "loses" what other threads held.
NOT_UNDER_VALGRIND += -x life.forking
# valgrind keeps a descriptor limit of its own,
NOT_UNDER_VALGRIND += -x exporter_without_descriptors -x descriptor_use_stays_flat
# and has too little address space for 17 simulated devices or GSan's terabytes.
NOT_UNDER_VALGRIND += -x 17th_device -x triton.

RUN_ON_SIM = LD_LIBRARY_PATH=$(abspath $(BUILD))/sim:$(abspath $(BUILD)) $(BUILD)/ctest/run-suite -j $$(nproc)

test-valgrind: build
	$(RUN_ON_SIM) --wrapper '$(VALGRIND)' $(NOT_UNDER_VALGRIND) $(CASES)

test-asan: build
	$(RUN_ON_SIM) --wrapper "env LD_PRELOAD=$$($(CC) -print-file-name=libasan.so)" $(or $(CASES),triton.)
