"$PROGRAMS/gpumem-demo"
