# frozen_string_literal: true

# Places orders with ActiveRecord, and prints the lines that scripts/stacks/programs.py describes.

require 'active_record'

PRODUCTS = 1..8
WRITERS = Integer(ARGV.first)

# As in a new Rails application, the pool has a connection for each thread.
ActiveRecord::Base.establish_connection(adapter: 'postgresql', pool: WRITERS + 1)
ActiveRecord::Migration.verbose = false
ActiveRecord::Schema.define do
  %i[orders receipts].each do |name|
    create_table name do |table|
      table.text :key
      table.timestamps
    end
  end
  create_table :items do |table|
    table.references :order, foreign_key: true
    table.integer :product
  end
  create_table(:stock) { |table| table.integer :quantity }
end

class Order < ActiveRecord::Base
  has_many :items
end

class Item < ActiveRecord::Base; end

class Receipt < ActiveRecord::Base; end

# The table has the name that the other programs use.
class Stock < ActiveRecord::Base
  self.table_name = 'stock'
end

def place_order(key)
  product = rand(PRODUCTS)
  Order.transaction do
    order = Order.create!(key: key, items: Array.new(2) { Item.new(product: product) })
    Stock.decrement_counter(:quantity, product)
    [order, *order.items]
  end
end

def attempt(key, &work)
  rows = ActiveRecord::Base.connection_pool.with_connection { work.call(key) }
  $stdout.write("ok #{key} #{rows.first.created_at.strftime('%s%L')} #{rows.map(&:id).join(' ')}\n")
rescue StandardError => e
  $stdout.write("error #{key} #{sqlstate(e) || 'none'} #{e.message.split.join(' ')}\n")
  sleep 0.1
end

def sqlstate(error)
  error.cause.try(:result)&.error_field(PG::PG_DIAG_SQLSTATE)
end

PRODUCTS.each { |product| Stock.create!(id: product, quantity: 0) }
$stdout.sync = true
input = Thread.new { $stdin.read }
writers = Array.new(WRITERS) do |writer|
  Thread.new do
    (0..).each do |n|
      break unless input.alive?

      attempt("order-#{writer}-#{n}") { |key| place_order(key) }
      attempt("receipt-#{writer}-#{n}") { |key| [Receipt.create!(key: key)] }
    end
  end
end
writers.each(&:join)
