moeblas_add_layer(checkpoint gguf.cpp gguf_layers.cpp mapped_file.cpp model.cpp)
