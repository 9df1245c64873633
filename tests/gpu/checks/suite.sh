# The C suite, in both interception modes.
# alone
# timeout: 300
"$BUNDLE/ctest/run-suite" ${SUITE_ARGS:-}
