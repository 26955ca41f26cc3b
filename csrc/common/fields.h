// Lists a struct's fields, in order, so that one reader can fill any of them from its Python record.
#pragma once

// Goes last in a struct. `kFields` lets a test hold the names to those of the record.
#define MDM_FIELDS(...)                                \
  static constexpr const char* kFields = #__VA_ARGS__; \
  template <class Visit>                               \
  void visit_fields(Visit visit) {                     \
    visit(__VA_ARGS__);                                \
  }
