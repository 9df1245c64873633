repo:
  namespace: gpumem
  api: v2.0
