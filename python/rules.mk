CHECKS += test-python
.PHONY: wheel test-python

wheel: build-tools
	@$(SETUP) python
	BUILDTYPE=$(BUILDTYPE) hatchling build --target wheel --directory dist;

test-python: build
	@$(SETUP) python
	mypy --config-file python/mypy.ini;
	BUILDTYPE=$(BUILDTYPE) BUILD_DIR=$(BUILD) pytest python/tests $(PYTEST_ARGS)
