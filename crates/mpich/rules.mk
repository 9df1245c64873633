# Opt-in, because the first run builds MPICH. docs/mpich.md describes the stages.
MPICH_DIR ?= $(abspath build/mpich)
MPICH_STAGES ?= cases stock example own-tests

.PHONY: test-mpich
test-mpich: tools
	@$(SETUP) nvcc
	@$(MAKE) --silent install PREFIX=$(MPICH_DIR)/prefix LIBDIR=lib
	PKG_CONFIG_PATH=$(MPICH_DIR)/prefix/lib/pkgconfig \
		tests/mpi/test-mpich.sh $(MPICH_DIR) $(TOOLS_DIR)/cuda13 $(TOOLS_DIR)/nccl $(MPICH_STAGES)
