needs_gpu
needs_module torch
python3 -X faulthandler "$BUNDLE/torch_checks.py" profiler-after-gpumem &
python3 -X faulthandler "$BUNDLE/torch_checks.py" profiler-before-gpumem
wait $!
