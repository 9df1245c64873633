# This file only calls the tools; docs/internals/building.md describes each target.

PREFIX ?= /usr/local
LIBDIR ?= lib
# release, or debug: no optimisation and quick to rebuild.
BUILDTYPE ?= release
BUILD ?= build/$(BUILDTYPE)
# Holds the virtualenv and NVIDIA's headers. Several checkouts may share one.
TOOLS_DIR ?= .tools
BUNDLE ?= dist/gpu-bundle
# x86_64 or aarch64.
WHEEL_ARCH ?= $(shell uname -m)

override TOOLS_DIR := $(abspath $(TOOLS_DIR))
export TOOLS_DIR
export CARGO_TARGET_DIR ?= $(CURDIR)/target
export PATH := $(TOOLS_DIR)/venv/bin:$(PATH)

# A line that starts a tool of the virtualenv ends in `;`, so that a shell finds it in that PATH.
SETUP := scripts/setup.sh $(TOOLS_DIR)
HEADER_TOOL := cargo run --quiet --locked --target-dir $(TOOLS_DIR)/cargo --package gpumem-headers --
# The product alone builds without NVIDIA's headers.
PRODUCT := $(BUILD)-product

# $(call configure,FOLDER,OPTIONS) makes a build folder, or gives it these options.
configure = meson $$([ -f $1/build.ninja ] && echo configure || echo setup) $1 $2
# $(call run-suite,FOLDER) runs that build's C suite on its simulator.
run-suite = LD_LIBRARY_PATH=$(abspath $1)/sim:$(abspath $1) $1/ctest/run-suite

.NOTPARALLEL:

# Building and installing

.PHONY: all build-tools product install demo wheel dist clean

all: product

# A machine that has meson and ninja needs no network for `make install`.
build-tools:
	@command -v ninja >/dev/null && meson --version 2>/dev/null | grep -qv '^0\.' || $(SETUP) build

product: build-tools
	@$(call configure,$(PRODUCT),--buildtype=$(BUILDTYPE) --prefix="$(abspath $(PREFIX))" --libdir=$(LIBDIR))
	@meson compile -C $(PRODUCT);

install: product
	@meson install -C $(PRODUCT) --no-rebuild;

demo: product
	@examples/demo/run.sh $(PRODUCT)/examples/demo/gpumem-demo $(PRODUCT)/sim

wheel: build-tools
	@BUILDTYPE=$(BUILDTYPE) scripts/wheel.sh $(WHEEL_ARCH) dist

dist:
	@scripts/dist.sh dist

clean:
	rm -rf build dist target

# Developing

.PHONY: tools configure build build-aarch64 sim headers record bundle

tools:
	@$(SETUP) build check cuda12 cuda13 nccl
	@command -v pkg-config >/dev/null || $(SETUP) pkgconf

configure: tools
	@$(call configure,$(BUILD),--buildtype=$(BUILDTYPE) --prefix=/ --libdir=lib --werror \
		-Dtests=true -Dsdk_dir=$(TOOLS_DIR))

build: configure
	@ninja -C $(BUILD) $(TARGETS);

build-aarch64: build-tools
	@scripts/aarch64/run.sh build build/aarch64

sim: configure
	@ninja -C $(BUILD) sim;

headers:
	@$(HEADER_TOOL) $(HEADERS)

record: build
	python3 scripts/abi_record.py $(BUILD)
	python3 scripts/symbols_page.py $(BUILD)

bundle: build
	@$(SETUP) nvcc rmm
	@$(SETUP) openmpi || echo "The bundle gets no Open MPI"
	@$(SETUP) ucx || echo "The bundle gets only one UCX"
	@$(SETUP) libfabric || echo "The bundle gets no libfabric with CUDA"
	MPICH_DIR='$(MPICH_DIR)' scripts/bundle.sh $(BUILD) $(BUNDLE)

# The stages of `make test`, in order

CHECKS += lint
CHECKS += check-headers
CHECKS += test-rust
CHECKS += test-c
CHECKS += test-package

# The stages that `make test-all` adds, in order

MORE_CHECKS += check-aarch64
MORE_CHECKS += test-models
MORE_CHECKS += test-debug
MORE_CHECKS += test-aarch64
MORE_CHECKS += test-drivers
MORE_CHECKS += test-installed
MORE_CHECKS += test-from-source
MORE_CHECKS += test-openmpi
MORE_CHECKS += test-python

.PHONY: test test-all $(CHECKS) $(MORE_CHECKS)

test: $(CHECKS)

test-all: test $(MORE_CHECKS)

lint: tools
	@$(SETUP) python
	cargo fmt --all --check
	cargo clippy --quiet --locked --workspace --all-targets -- --deny warnings
	ruff check . && ruff format --check .
	mypy;

check-headers:
	$(HEADER_TOOL) --check

check-aarch64:
	scripts/aarch64/run.sh check

# The fuzz tests count the whole heap and change the environment, so they run by themselves.
FUZZ = GPUMEM_SIM_DIR=$(abspath $(BUILD))/sim cargo test --quiet --locked --workspace \
	--exclude gpumem-preload --lib fuzz:: -- --ignored

test-rust: sim
	GPUMEM_SIM_DIR=$(abspath $(BUILD))/sim cargo test --quiet --locked --workspace
	$(FUZZ)

# The models have a folder of their own, since the flag would make Cargo rebuild the usual one.
WITH_LOOM := RUSTFLAGS='--cfg loom' CARGO_TARGET_DIR=$(CARGO_TARGET_DIR)/loom

test-models:
	$(WITH_LOOM) cargo clippy --quiet --locked --lib --profile test -- --deny warnings
	$(WITH_LOOM) cargo test --quiet --locked --lib ::model::

test-c: configure
	meson test -C $(BUILD) --print-errorlogs $(TESTS);

# These groups depend on the shape of the driver's entry points.
SHAPE_CASES := intercept. intercept-late. hooks. linked- per-thread. static-sim. opened-late. no-runtime.

# Only a debug build has the core's assertions.
test-debug:
	@$(MAKE) --no-print-directory build BUILDTYPE=debug BUILD=build/debug TARGETS=suite
	$(call run-suite,build/debug) $(or $(CASES),/on)
	for shape in $(if $(CASES),,A C); do \
		SUITE_STUBS=$$shape $(call run-suite,build/debug) $(SHAPE_CASES) || exit; done

# These are about scale, and take minutes under the emulator.
NOT_UNDER_QEMU := -x load.cost_grows -x load.sixty_four -x crowded_device -x descriptor_use_stays_flat
# These repeat one step thousands of times, and other cases take that step under the emulator.
NOT_UNDER_QEMU += -x random_sizes_leave -x ranks_that_nearly_fill -x a_child_forked_during -x pool.free_memory
NOT_UNDER_QEMU += -x faults.every_driver_call -x triton.driver_failures -x threads_and_resets_meet

test-aarch64: build-tools
	@scripts/aarch64/run.sh test build/aarch64 $(or $(CASES),$(NOT_UNDER_QEMU) /on)

INSTALLED := $(abspath $(BUILD))-installed

test-installed: build
	rm -rf $(INSTALLED)
	meson install -C $(BUILD) --no-rebuild --quiet --destdir $(INSTALLED)/prefix;
	PKG_CONFIG_PATH=$(INSTALLED)/prefix/lib/pkgconfig cmake -S ctest -B $(INSTALLED)/ctest -G Ninja \
		--log-level=WARNING -DCUDA_DIR=$(TOOLS_DIR)/cuda13 -DNCCL_DIR=$(TOOLS_DIR)/nccl
	cmake --build $(INSTALLED)/ctest;
	ctest --test-dir $(INSTALLED)/ctest --output-on-failure --no-tests=error;

test-package: build
	BUILD_DIR=$(BUILD) pytest tests/package -m "not from_source" $(PYTEST_ARGS)

test-from-source: build
	BUILD_DIR=$(BUILD) pytest tests/package -m from_source $(PYTEST_ARGS)

test-drivers: build build-aarch64
	BUILD_DIR=$(BUILD) PYTHONPATH=tests/package pytest tests/drivers $(PYTEST_ARGS)

test-python: build
	@$(SETUP) python
	BUILDTYPE=$(BUILDTYPE) BUILD_DIR=$(BUILD) pytest python/tests $(PYTEST_ARGS)

OPENMPI_DIR := $(abspath $(BUILD))-openmpi

test-openmpi: build
	meson install -C $(BUILD) --no-rebuild --quiet --destdir $(OPENMPI_DIR)/prefix;
	PKG_CONFIG_PATH=$(OPENMPI_DIR)/prefix/lib/pkgconfig \
		tests/mpi/test-openmpi.sh $(OPENMPI_DIR) $(or $(OPENMPI_STAGES),open-mpi beside-ucx leak staged pool random)

# Longer tests, which `make test-all` leaves out

.PHONY: test-models-long test-fuzz-long test-valgrind test-asan test-mpich
.PHONY: test-wheel-aarch64 test-conda

test-wheel-aarch64:
	@WHEEL_FOR_AARCH64=1 $(MAKE) --no-print-directory test-python PYTEST_ARGS='-k aarch64'

test-conda:
	@$(SETUP) rattler-build
	$(TOOLS_DIR)/rattler-build/bin/rattler-build build --recipe packaging/conda/recipe.yaml \
		--channel conda-forge --output-dir dist/conda

PREEMPTIONS ?= 4

test-models-long:
	LOOM_MAX_PREEMPTIONS=$(PREEMPTIONS) $(WITH_LOOM) cargo test --locked --lib ::model::

FUZZ_CASES ?= 100000
FUZZ_SEED ?= 1

test-fuzz-long: sim
	PROPTEST_CASES=$(FUZZ_CASES) PROPTEST_RNG_SEED=$(FUZZ_SEED) $(FUZZ)

VALGRIND := valgrind --quiet --error-exitcode=1 --trace-children=yes --fair-sched=yes --vgdb=no \
	--trace-children-skip=*/python*,*/sh,*/failing-cases --smc-check=all \
	--leak-check=full --show-leak-kinds=definite --errors-for-leak-kinds=definite \
	--suppressions=$(CURDIR)/ctest/valgrind.supp
# These cases start dozens of processes each.
NOT_UNDER_VALGRIND := -x load. -x faults.every_driver_call
# A forked child "loses" what other threads held.
NOT_UNDER_VALGRIND += -x life.forking
# valgrind keeps a descriptor limit of its own.
NOT_UNDER_VALGRIND += -x exporter_without_descriptors -x descriptor_use_stays_flat
# valgrind has too little address space for 17 simulated devices or GSan's terabytes.
NOT_UNDER_VALGRIND += -x 17th_device -x triton.

test-valgrind: build
	$(call run-suite,$(BUILD)) -j $$(nproc) --wrapper '$(VALGRIND)' $(NOT_UNDER_VALGRIND) $(CASES)

test-asan: build
	$(call run-suite,$(BUILD)) -j $$(nproc) \
		--wrapper "env LD_PRELOAD=$$($(CC) -print-file-name=libasan.so)" $(or $(CASES),triton.)

# The first run builds MPICH. docs/internals/testing.md describes the stages.
MPICH_DIR ?= $(abspath build/mpich)
MPICH_STAGES ?= cases preloaded pool random datatypes stock example own-tests

test-mpich: tools
	@$(SETUP) nvcc
	@$(MAKE) --silent install PREFIX=$(MPICH_DIR)/prefix LIBDIR=lib
	PKG_CONFIG_PATH=$(MPICH_DIR)/prefix/lib/pkgconfig \
		tests/mpi/test-mpich.sh $(MPICH_DIR) $(TOOLS_DIR)/cuda13 $(TOOLS_DIR)/nccl $(MPICH_STAGES)
