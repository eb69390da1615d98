#error "this stands where PufferLib's own header would, and must not be included"
