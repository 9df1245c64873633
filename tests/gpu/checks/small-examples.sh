# The examples of the range allocator, the heap and the shadow pool.
for name in space heap shadow_pool; do
    "$PROGRAMS/example-$name"
done
