# The C suite, in both interception modes.
# timeout: 150
"$BUNDLE/ctest/run-suite" ${SUITE_ARGS:-}
