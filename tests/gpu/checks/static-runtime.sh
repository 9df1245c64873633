needs_gpu
"$PROGRAMS/free_hooks"
