# A million random operations by 4 processes of 8 threads. It measures free memory, so runs alone.
# timeout: 120
"$BUNDLE/ctest/run-suite" --verbose --long load.four_processes_of_eight_threads
