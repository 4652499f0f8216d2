moeblas_add_layer(reference experts.cpp product.cpp route.cpp)
