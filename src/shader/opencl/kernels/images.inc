// Packed weights read through 1-D images of their buffers, and so through the texture cache. A pixel
// is four words. An image can be neither a field nor a variable, so these macros reach for parameters by name.

#define RUN_IMAGES , __read_only image1d_buffer_t weights_image, __read_only image1d_buffer_t gate_image
#define IMAGE_NAMES , weights_image, gate_image
#define RECORD_IMAGE , __read_only image1d_buffer_t image, Ptr origin

FUNCTION uint4 pixel_at(Ptr at RECORD_IMAGE) { return read_imageui(image, (int)((at - origin) >> 4)); }
FUNCTION uint word_in_pixel(Ptr at RECORD_IMAGE) {
    uint4 pixel = pixel_at(at, image, origin);
    uint2 pair = ((at - origin) & 8) != 0 ? pixel.hi : pixel.lo;
    return ((at - origin) & 4) != 0 ? pair.y : pair.x;
}
#define load_packed128(at) pixel_at(at, image, origin)
#define load_packed32(at) word_in_pixel(at, image, origin)

#define load_block(source, block) \
    (source.is_gate ? load_record(source.strip, block, source.lane, gate_image, own.gate) \
                    : load_record(source.strip, block, source.lane, weights_image, own.weights))
