add_custom_target(examples)

function(add_example source)
  get_filename_component(name ${source} NAME_WE)
  add_executable(${name} ${source})
  target_link_libraries(${name} PRIVATE cliq m)
  add_dependencies(examples ${name})
endfunction()

add_example(hello.c)
add_example(language_model/train.c)
if(CLIQ_HAS_CUDA)
  add_example(language_model/train_gpu.cu)
endif()
