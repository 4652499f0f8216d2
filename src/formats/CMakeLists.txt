moeblas_add_layer(formats formats.cpp floats.cpp k_quants.cpp mxfp4.cpp simple_quants.cpp)
