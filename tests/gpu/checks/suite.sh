# The C suite, in both interception modes.
# alone
# timeout: 480
"$BUNDLE/ctest/run-suite" ${SUITE_ARGS:-}
