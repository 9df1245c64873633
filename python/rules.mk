CHECKS += test-python
.PHONY: python-tools wheel test-python

python-tools: tools
	@$(SETUP) python

wheel: python-tools build
	GPUMEM_WHEEL_BUILD_DIR=$(BUILD) hatchling build --target wheel --directory dist;

test-python: python-tools build
	mypy --config-file python/mypy.ini;
	BUILD_DIR=$(BUILD) pytest python/tests $(PYTEST_ARGS)
